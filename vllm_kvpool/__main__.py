from vllm_kvpool.cli import main

main()
