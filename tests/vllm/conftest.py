import os

# Only scripts/test_vllm has vLLM, and keeps it off the network.
collect_ignore_glob = [] if os.environ.get("QGEN_TEST_VLLM") else ["*"]
