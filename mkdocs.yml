site_name: pytest-neuron
site_dir: build/site
use_directory_urls: false  # so that the pages open from disk too
strict: true
theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from elsewhere
  navigation_depth: 2
extra_css: [docs/site/tables.css]
plugins: [search]
hooks: [docs/site/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# Paths start at the repository's root: see docs/site/hooks.py.
nav:
  - Home: README.md
  - Guides:
      - Tutorial: docs/guides/tutorial.md
      - Check that a server serves right: docs/guides/checks.md
      - Mark hardware-only tests: docs/guides/marking-tests.md
      - Share a server: docs/guides/sharing-servers.md
      - Export and then serve: docs/guides/jobs.md
      - Keep a server warm: docs/guides/keep.md
      - Test chat, embeddings or LoRA: docs/guides/embeddings-chat-lora.md
      - Use your own server: docs/guides/http-server.md
      - Test a running server: docs/guides/attach.md
      - Test a SageMaker endpoint: docs/guides/sagemaker.md
      - Test a group of servers: docs/guides/groups.md
      - Test a compose file: docs/guides/compose.md
      - Test a Kubernetes manifest: docs/guides/manifests.md
      - Run on Kubernetes: docs/guides/kubernetes.md
      - Test under load: docs/guides/load.md
      - Gate an SDK upgrade: docs/guides/gate.md
      - From a red run to a bug report: docs/guides/triage.md
      - Check against a reference: docs/guides/references.md
      - Test on NVIDIA GPUs: docs/guides/gpus.md
      - Write references on a GPU: docs/guides/gpu-references.md
      - Set up a runner: docs/guides/runner.md
      - Find a fault: docs/guides/troubleshooting.md
  - Reference:
      - markers.md
      - docs/reference/api.md
      - docs/reference/verdicts.md
      - docs/reference/command-line.md
      - docs/reference/vllm.md
      - docs/reference/tgi.md
      - docs/reference/torchserve.md
      - docs/reference/tensorrt-llm.md
      - docs/reference/gate-rules.md
      - docs/reference/report.md
      - docs/reference/simulator.md
      - CHANGELOG.md
  - Internals:
      - docs/internals/how-it-works.md
      - docs/internals/what-was-tried.md
      - docs/internals/benchmarks.md
      - docs/internals/contributing.md
