"""vLLM on one GPU, stock against tilemoe: python -m tilemoe.benchmarks.in_vllm"""
