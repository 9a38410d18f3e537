"""How a node's driver is asked, from inside a pod, what the pod has and what is in use."""
