"""The host's hardware, and who holds it. Other packages know only `protocol.py` of each sort."""
