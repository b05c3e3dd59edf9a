# Command lines from vLLM's recipes, by that project's contributors: github.com/vllm-project/recipes.
# Each heading is a file and its commit. These are all of those files' distinct serving lines, except
# those for images, audio or video, and for checkpoints that Baton doesn't read: Gemma 4 E2B and E4B,
# and AMD's MXFP4 previews. Some files are drafts from pull requests.
#
# line      What follows `vllm serve`, or the image in `docker run`. The script's variables are filled
#           in, and so is a model given as <MODEL> or `...`.
# config    The published config.json to dry-run it with: its model's, or else a relative's.
# context   The model's own limit, as the recipe gives it, where the relative's is too short.
# gpu       The memory of the recipe's card, or 141GB where it names none.
# file      What its --config file holds.
# refused   Part of Baton's error.
# mistyped  The recipe has a slip that no parser would take.

DeepSeek-R1/DeepSeek-R1.md at ba1d9e23:
  - line: >-
      --disable-log-requests --trust-remote-code --port 8888 --model deepseek-ai/DeepSeek-R1-0528
      --tensor-parallel-size 8 --gpu-memory-utilization 0.95 --max-model-len=65536
      --max-num-batched-tokens=32768 --enable_expert_parallel
    config: deepseek-ai--DeepSeek-R1
    gpu: 180GB
  - line: >-
      --disable-log-requests --trust-remote-code --port 8888 --model nvidia/DeepSeek-R1-FP4
      --tensor-parallel-size 4 --gpu-memory-utilization 0.95 --max-model-len=65536
      --max-num-batched-tokens=32768 --enable_expert_parallel
    config: nvidia--DeepSeek-V3.1-NVFP4
    gpu: 180GB

DeepSeek/AMD_GPU/README.md at 90986347:
  - line: >-
      deepseek-ai/DeepSeek-R1 -tp 8 --max-model-len 32768 --block-size 1 --max_seq_len_to_capture
      32768 --no-enable-prefix-caching --max-num-batched-tokens 32768 --gpu-memory-utilization 0.95
      --trust-remote-code
    config: deepseek-ai--DeepSeek-R1
    gpu: 192GB

DeepSeek/DeepSeek-V3.md at ece0183f:
  - line: >-
      deepseek-ai/DeepSeek-R1-0528 --trust-remote-code --tensor-parallel-size 8
      --enable-expert-parallel
    config: deepseek-ai--DeepSeek-R1
    gpu: 141GB
  - line: >-
      deepseek-ai/DeepSeek-R1-0528 --trust-remote-code --data-parallel-size 8
      --enable-expert-parallel
    config: deepseek-ai--DeepSeek-R1
    gpu: 141GB
  - line: >-
      nvidia/DeepSeek-R1-FP4 --trust-remote-code --tensor-parallel-size 4 --enable-expert-parallel
    config: nvidia--DeepSeek-V3.1-NVFP4
    gpu: 180GB
  - line: >-
      nvidia/DeepSeek-R1-FP4 --trust-remote-code --data-parallel-size 4 --enable-expert-parallel
    config: nvidia--DeepSeek-V3.1-NVFP4
    gpu: 180GB

DeepSeek/DeepSeek-V3_1.md at 4be51696:
  - line: >-
      deepseek-ai/DeepSeek-V3.1 --enable-expert-parallel --tensor-parallel-size 8
      --served-model-name ds31
    config: deepseek-ai--DeepSeek-V3
    gpu: 141GB

DeepSeek/DeepSeek-V3_2-Exp.md at fc8074b4:
  - line: >-
      deepseek-ai/DeepSeek-V3.2-Exp -tp 8 --max-num-seqs 128
    config: deepseek-ai--DeepSeek-V3.2
    gpu: 141GB
  - line: >-
      deepseek-ai/DeepSeek-V3.2-Exp -dp 8 --enable-expert-parallel
    config: deepseek-ai--DeepSeek-V3.2
    gpu: 141GB
  - line: >-
      deepseek-ai/DeepSeek-V3.2-Exp -tp 8
    config: deepseek-ai--DeepSeek-V3.2
    gpu: 141GB

DeepSeek/DeepSeek-V3_2.md at 1b65784a:
  - line: >-
      serve deepseek-ai/DeepSeek-V3.2 --tensor-parallel-size 8 --tokenizer-mode deepseek_v32
      --tool-call-parser deepseek_v32 --reasoning-parser deepseek_v3
    config: deepseek-ai--DeepSeek-V3.2
    gpu: 141GB
    refused: "unexpected extra argument"
    mistyped: true

DeepSeek/DeepSeek-V4-AMD.md at 0e0ada6c:
  - line: >-
      /home/models/DeepSeek-V4-Pro --host localhost --port 8001 --dtype auto --kv-cache-dtype fp8
      --tensor-parallel-size 8 --max-num-seqs 128 --max-num-batched-tokens 8192
      --distributed-executor-backend mp --trust-remote-code --gpu-memory-utilization 0.6
      --moe-backend triton_unfused --tokenizer-mode deepseek_v4 --reasoning-parser deepseek_v4
      --async-scheduling --enforce-eager
    config: deepseek-ai--DeepSeek-V4-Pro
    gpu: 288GB
  - line: >-
      /home/models/DeepSeek-V4-Flash --host localhost --port 8001 --dtype auto
      --tensor-parallel-size 4 --max-num-seqs 16 --max-num-batched-tokens 1024
      --distributed-executor-backend mp --trust-remote-code --gpu-memory-utilization 0.35
      --moe-backend triton_unfused --tokenizer-mode deepseek_v4 --async-scheduling --enforce-eager
    config: deepseek-ai--DeepSeek-V4-Flash
    gpu: 288GB

DeepSeek/DeepSeekR1-B200.md at 1e71652e:
  - line: >-
      nvidia/DeepSeek-R1-FP4 -tp 4 --max-model-len 8192 --no-enable-prefix-caching --port 8049
      --speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'
    config: nvidia--DeepSeek-V3.1-NVFP4
    gpu: 180GB
  - line: >-
      nvidia/DeepSeek-R1-FP4 --quantization="modelopt_fp4" --trust-remote-code --max-model-len=2048
      --block-size=128 --max-num-seqs=256 --enable-expert-parallel --gpu-memory-utilization=0.8
      --tensor-parallel-size=1 --data-parallel-size=4
    config: nvidia--DeepSeek-V3.1-NVFP4
    gpu: 180GB

GLM/GLM5.md at bca74e2c:
  - line: >-
      zai-org/GLM-5-FP8 --tensor-parallel-size 8 --tool-call-parser glm47 --reasoning-parser glm45
      --enable-auto-tool-choice --served-model-name glm-5-fp8 --trust-remote-code
    config: zai-org--GLM-5.3-FP8
    gpu: 141GB
  - line: >-
      zai-org/GLM-5-FP8 --tensor-parallel-size 8 --speculative-config.method mtp
      --speculative-config.num_speculative_tokens 1 --tool-call-parser glm47 --reasoning-parser
      glm45 --enable-auto-tool-choice --served-model-name glm-5-fp8
    config: zai-org--GLM-5.3-FP8
    gpu: 141GB

Google/Gemma4.md at 6e743439:
  - line: >-
      google/gemma-4-31B-it --tensor-parallel-size 2 --max-model-len 32768 --gpu-memory-utilization
      0.90
    config: nvidia--Gemma-4-31B-IT-NVFP4
    gpu: 80GiB
  - line: >-
      google/gemma-4-26B-A4B-it --max-model-len 32768 --gpu-memory-utilization 0.90
    config: google--gemma-4-26B-A4B
    gpu: 80GiB
  - line: >-
      google/gemma-4-26B-A4B-it
    config: google--gemma-4-26B-A4B
    gpu: 192GB
  - line: >-
      --model google/gemma-4-31B-it --tensor-parallel-size 2 --max-model-len 32768
      --gpu-memory-utilization 0.90 --host 0.0.0.0 --port 8000
    config: nvidia--Gemma-4-31B-IT-NVFP4
    gpu: 80GiB
  - line: >-
      --model google/gemma-4-31B-it --tensor-parallel-size 8 --max-model-len 16384
      --disable_chunked_mm_input --host 0.0.0.0 --port 8000
    config: nvidia--Gemma-4-31B-IT-NVFP4
    gpu: 32GB
  - line: >-
      --model google/gemma-4-26B-A4B-it --host 0.0.0.0 --port 8000
    config: google--gemma-4-26B-A4B
    gpu: 192GB
  - line: >-
      google/gemma-4-31B-it --max-model-len 16384 --enable-auto-tool-choice --reasoning-parser
      gemma4 --tool-call-parser gemma4
    config: nvidia--Gemma-4-31B-IT-NVFP4
    gpu: 80GiB
  - line: >-
      google/gemma-4-31B-it --max-model-len 8192 --enable-auto-tool-choice --tool-call-parser gemma4
      --reasoning-parser gemma4
    config: nvidia--Gemma-4-31B-IT-NVFP4
    gpu: 80GiB
  - line: >-
      google/gemma-4-31B-it --tensor-parallel-size 2 --max-model-len 32768
      --no-enable-prefix-caching --limit-mm-per-prompt image=0,audio=0 --async-scheduling
    config: nvidia--Gemma-4-31B-IT-NVFP4
    gpu: 80GiB
  - line: >-
      google/gemma-4-31B-it --tensor-parallel-size 2 --max-model-len 16384 --gpu-memory-utilization
      0.90 --enable-auto-tool-choice --reasoning-parser gemma4 --tool-call-parser gemma4
      --limit-mm-per-prompt image=4,audio=1 --async-scheduling --host 0.0.0.0 --port 8000
    config: nvidia--Gemma-4-31B-IT-NVFP4
    gpu: 80GiB

Llama/Llama3.1-405B-ROCm.md at 3c5db84a:
  - line: >-
      amd/Llama-3.1-405B-Instruct-FP8-KV/ --tensor-parallel-size 1 --max-num-batched-tokens 32768
      --port 8000 --trust-remote-code --no-enable-prefix-caching --disable-log-requests
      --gpu_memory_utilization 0.9 --async-scheduling --load-format safetensors --compilation-config
      '{"cudagraph_mode":"FULL_AND_PIECEWISE", "custom_ops": ["-rms_norm", "-quant_fp8",
      "-silu_and_mul"]}' --kv-cache-dtype fp8
    config: nvidia--Llama-3.1-70B-Instruct-FP8
    gpu: 288GB

Llama/Llama3.1_AMD.md at 685ee2a0:
  - line: >-
      meta-llama/Llama-3.1-8B-Instruct --disable-log-requests -tp 1
    config: meta-llama--Meta-Llama-3.1-8B
    gpu: 192GB

Llama/Llama3.3-70B-ROCm.md at 584c0c64:
  - line: >-
      amd/Llama-3.3-70B-Instruct-FP8-KV/ --tensor-parallel-size 1 --max-num-batched-tokens 32768
      --port 8000 --trust-remote-code --no-enable-prefix-caching --disable-log-requests
      --gpu_memory_utilization 0.9 --async-scheduling --load-format safetensors --compilation-config
      '{"cudagraph_mode":"FULL_AND_PIECEWISE", "custom_ops": ["-rms_norm", "-quant_fp8",
      "-silu_and_mul"]}' --kv-cache-dtype fp8
    config: nvidia--Llama-3.1-70B-Instruct-FP8
    gpu: 288GB

Llama/Llama3.3-70B.md at ef9f0e0a:
  - line: >-
      nvidia/Llama-3.3-70B-Instruct-FP4 --host 0.0.0.0 --port 8000 --kv-cache-dtype fp8
      --trust-remote-code --gpu-memory-utilization 0.9 --compilation-config
      '{"pass_config":{"enable_fi_allreduce_fusion":true,"enable_attn_fusion":true,"enable_noop":true},"custom_ops":["+quant_fp8","+rms_norm"],"cudagraph_mode":"FULL_DECODE_ONLY","splitting_ops":[]}'
      --async-scheduling --enable-chunked-prefill --no-enable-prefix-caching
      --pipeline-parallel-size 1 --tensor-parallel-size 1 --max-num-seqs 512
      --max-num-batched-tokens 8192 --max-model-len 9216
    config: nvidia--Llama-3.1-70B-Instruct-FP8
    gpu: 180GB
  - line: >-
      nvidia/Llama-3.3-70B-Instruct-FP8 --host 0.0.0.0 --port 8000 --kv-cache-dtype fp8
      --trust-remote-code --gpu-memory-utilization 0.9 --compilation-config {}
      --enable-chunked-prefill --no-enable-prefix-caching --pipeline-parallel-size 1
      --tensor-parallel-size 1 --max-num-seqs 512 --max-num-batched-tokens 8192 --max-model-len 9216
    config: nvidia--Llama-3.1-70B-Instruct-FP8
    gpu: 141GB

Llama/Llama3.3_70B_AMD.md at 2a449a6a:
  - line: >-
      meta-llama/Llama-3.3-70B-Instruct --disable-log-requests --port 8005 -tp 2
    config: nvidia--Llama-3.1-70B-Instruct-FP8
    gpu: 192GB

MiniMax/MiniMax-M2.5.md at 624466c3:
  - line: >-
      MiniMaxAI/MiniMax-M2.5 --tensor-parallel-size 4 --tool-call-parser minimax_m2
      --reasoning-parser minimax_m2_append_think --enable-auto-tool-choice --trust-remote-code
    config: MiniMaxAI--MiniMax-M2.7
    gpu: 141GB

MiniMax/MiniMax-M2.md at 34b05a1e:
  - line: >-
      MiniMaxAI/MiniMax-M2 --tensor-parallel-size 4 --tool-call-parser minimax_m2 --reasoning-parser
      minimax_m2_append_think --enable-auto-tool-choice
    config: MiniMaxAI--MiniMax-M2.7
    gpu: 141GB
  - line: >-
      MiniMaxAI/MiniMax-M2 --data-parallel-size 8 --enable-expert-parallel --tool-call-parser
      minimax_m2 --reasoning-parser minimax_m2_append_think --enable-auto-tool-choice
    config: MiniMaxAI--MiniMax-M2.7
    gpu: 141GB
  - line: >-
      MiniMaxAI/MiniMax-M2 --tensor-parallel-size 4 --tool-call-parser minimax_m2 --reasoning-parser
      minimax_m2_append_think --enable-auto-tool-choice --compilation-config "{\"cudagraph_mode\":
      \"PIECEWISE\"}"
    config: MiniMaxAI--MiniMax-M2.7
    gpu: 141GB

MiniMax/Minimax-M2_AMD.md at 0fd7dfeb:
  - line: >-
      MiniMaxAI/MiniMax-M2 --tensor-parallel-size 4 --tool-call-parser minimax_m2 --reasoning-parser
      minimax_m2_append_think --enable-auto-tool-choice --trust-remote-code --disable-log-requests
    config: MiniMaxAI--MiniMax-M2.7
    gpu: 192GB

models/deepseek-ai/DeepSeek-V4-Flash.yaml at ec99fcc6:
  - line: >-
      deepseek-ai/DeepSeek-V4-Flash --trust-remote-code --kv-cache-dtype fp8 --block-size 256 --port
      8000 --data-parallel-size 4 --enable-expert-parallel --tokenizer-mode deepseek_v4
      --reasoning-parser deepseek_v4 --max-model-len auto --max-num-batched-tokens 16384
      --max-num-seqs 8 --enforce-eager --no-disable-hybrid-kv-cache-manager
      --disable-uvicorn-access-log --kv-transfer-config
      '{"kv_connector":"MooncakeConnector","kv_role":"kv_both","kv_load_failure_policy":"fail","kv_buffer_device":"cuda","kv_connector_extra_config":{"enforce_handshake_compat":false,"mooncake_protocol":"rdma"}}'
    config: deepseek-ai--DeepSeek-V4-Flash
    gpu: 141GB
  - line: >-
      deepseek-ai/DeepSeek-V4-Flash --trust-remote-code --kv-cache-dtype fp8 --block-size 256 --port
      8001 --data-parallel-size 4 --enable-expert-parallel --tokenizer-mode deepseek_v4
      --reasoning-parser deepseek_v4 --max-model-len auto --max-num-seqs 512
      --max-num-batched-tokens 512 --compilation-config
      '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY","max_cudagraph_capture_size":512,"compile_ranges_endpoints":[512]}'
      --no-disable-hybrid-kv-cache-manager --disable-uvicorn-access-log --kv-transfer-config
      '{"kv_connector":"MooncakeConnector","kv_role":"kv_both","kv_load_failure_policy":"fail","kv_buffer_device":"cuda","kv_connector_extra_config":{"enforce_handshake_compat":false,"mooncake_protocol":"rdma"}}'
    config: deepseek-ai--DeepSeek-V4-Flash
    gpu: 141GB
  - line: >-
      deepseek-ai/DeepSeek-V4-Flash --trust-remote-code --kv-cache-dtype fp8 --block-size 256 --port
      8000 --data-parallel-size 4 --enable-expert-parallel --tokenizer-mode deepseek_v4
      --reasoning-parser deepseek_v4 --max-model-len auto --max-num-batched-tokens 16384
      --max-num-seqs 8 --enforce-eager --no-disable-hybrid-kv-cache-manager
      --disable-uvicorn-access-log --kv-transfer-config
      '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'
    config: deepseek-ai--DeepSeek-V4-Flash
    gpu: 141GB
  - line: >-
      deepseek-ai/DeepSeek-V4-Flash --trust-remote-code --kv-cache-dtype fp8 --block-size 256 --port
      8001 --data-parallel-size 4 --enable-expert-parallel --tokenizer-mode deepseek_v4
      --reasoning-parser deepseek_v4 --max-model-len auto --max-num-seqs 512
      --max-num-batched-tokens 512 --compilation-config
      '{"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY","max_cudagraph_capture_size":512,"compile_ranges_endpoints":[512]}'
      --no-disable-hybrid-kv-cache-manager --disable-uvicorn-access-log --kv-transfer-config
      '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'
    config: deepseek-ai--DeepSeek-V4-Flash
    gpu: 141GB

moonshotai/Kimi-K2-Think.md at b13533a2:
  - line: >-
      moonshotai/Kimi-K2-Thinking --tensor-parallel-size 8 --enable-auto-tool-choice
      --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 --trust-remote-code
    config: moonshotai--Kimi-K2.5
    gpu: 141GB
  - line: >-
      moonshotai/Kimi-K2-Thinking --tensor-parallel-size 8 --decode-context-parallel-size 8
      --enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2
      --trust-remote-code
    config: moonshotai--Kimi-K2.5
    gpu: 141GB
    refused: "--decode-context-parallel-size 8 isn't supported"
  - line: >-
      moonshotai/Kimi-K2-Thinking --tensor-parallel-size 8 --no-enable-prefix-caching
      --enable-auto-tool-choice --tool-call-parser kimi_k2 --reasoning-parser kimi_k2
      --trust-remote-code
    config: moonshotai--Kimi-K2.5
    gpu: 192GB

moonshotai/Kimi-K2.5.md at f27c3f9e:
  - line: >-
      moonshotai/Kimi-K2.5 -tp 8 --mm-encoder-tp-mode data --tool-call-parser kimi_k2
      --reasoning-parser kimi_k2 --trust-remote-code
    config: moonshotai--Kimi-K2.5
    gpu: 141GB

moonshotai/Kimi-K2.md at c9bc6718:
  - line: >-
      moonshotai/Kimi-K2-Instruct --trust-remote-code --tokenizer-mode auto --tensor-parallel-size 8
      --pipeline-parallel-size 2 --dtype bfloat16 --quantization fp8 --max-model-len 2048
      --max-num-seqs 1 --max-num-batched-tokens 1024 --enable-chunked-prefill --disable-log-requests
      --kv-cache-dtype fp8 -dcp 8
    config: moonshotai--Kimi-K2-Instruct
    gpu: 80GiB
    refused: "--pipeline-parallel-size 2 isn't supported"
  - line: >-
      moonshotai/Kimi-K2-Instruct --port 8000 --served-model-name kimi-k2 --trust-remote-code
      --data-parallel-size 16 --data-parallel-size-local 8 --data-parallel-address $MASTER_IP
      --data-parallel-rpc-port $PORT --enable-expert-parallel --max-num-batched-tokens 8192
      --max-num-seqs 256 --gpu-memory-utilization 0.85 --enable-auto-tool-choice --tool-call-parser
      kimi_k2
    config: moonshotai--Kimi-K2-Instruct
    gpu: 80GiB
  - line: >-
      moonshotai/Kimi-K2-Instruct --headless --data-parallel-start-rank 8 --port 8000
      --served-model-name kimi-k2 --trust-remote-code --data-parallel-size 16
      --data-parallel-size-local 8 --data-parallel-address $MASTER_IP --data-parallel-rpc-port $PORT
      --enable-expert-parallel --max-num-batched-tokens 8192 --max-num-seqs 256
      --gpu-memory-utilization 0.85 --enable-auto-tool-choice --tool-call-parser kimi_k2
    config: moonshotai--Kimi-K2-Instruct
    gpu: 80GiB
    refused: "--headless isn't supported"
  - line: >-
      moonshotai/Kimi-K2-Instruct --tensor-parallel-size 8 --no-enable-prefix-caching
      --trust-remote-code
    config: moonshotai--Kimi-K2-Instruct
    gpu: 192GB

Moonshotai/Kimi-K2.md at 1f495909:
  - line: >-
      /dev/shm/Kimi-K2-Instruct --trust-remote-code --tokenizer-mode auto --tensor-parallel-size 8
      --pipeline-parallel-size 2 --dtype bfloat16 --quantization fp8 --max-model-len 2048
      --max-num-seqs 1 --max-num-batched-tokens 1024 --enable-chunked-prefill --disable-log-requests
      --kv-cache-dtype fp8
    config: moonshotai--Kimi-K2-Instruct
    gpu: 80GiB
    refused: "--pipeline-parallel-size 2 isn't supported"
  - line: >-
      /dev/shm/Kimi-K2-Instruct --port 8000 --served-model-name kimi-k2 --trust-remote-code
      --data-parallel-size 16 --data-parallel-size-local 8 --data-parallel-address $MASTER_IP
      --data-parallel-rpc-port $PORT --enable-expert-parallel --max-num-batched-tokens 8192
      --max-num-seqs 256 --gpu-memory-utilization 0.85 --enable-auto-tool-choice --tool-call-parser
      kimi_k2
    config: moonshotai--Kimi-K2-Instruct
    gpu: 141GB
  - line: >-
      /dev/shm/Kimi-K2-Instruct --headless --data-parallel-start-rank 8 --port 8000
      --served-model-name kimi-k2 --trust-remote-code --data-parallel-size 16
      --data-parallel-size-local 8 --data-parallel-address $MASTER_IP --data-parallel-rpc-port $PORT
      --enable-expert-parallel --max-num-batched-tokens 8192 --max-num-seqs 256
      --gpu-memory-utilization 0.85 --enable-auto-tool-choice --tool-call-parser kimi_k2
    config: moonshotai--Kimi-K2-Instruct
    gpu: 141GB
    refused: "--headless isn't supported"

moonshotai/Kimi-Linear-48B-A3B-Instruct.md at 0e45262b:
  - line: >-
      moonshotai/Kimi-Linear-48B-A3B-Instruct
    config: moonshotai--Kimi-Linear-48B-A3B-Instruct
    gpu: 192GB
  - line: >-
      moonshotai/Kimi-Linear-48B-A3B-Instruct --tensor-parallel-size 1
    config: moonshotai--Kimi-Linear-48B-A3B-Instruct
    gpu: 192GB

moonshotai/Kimi-Linear.md at c82ec555:
  - line: >-
      moonshotai/Kimi-Linear-48B-A3B-Instruct --port 8000 --te --max-model-len 1048576
      --trust-remote-code
    config: moonshotai--Kimi-Linear-48B-A3B-Instruct
    gpu: 141GB
    refused: "No such option: --te"
    mistyped: true
  - line: >-
      moonshotai/Kimi-Linear-48B-A3B-Instruct --port 8000 --tensor-parallel-size 8 --max-model-len
      1048576 --trust-remote-code
    config: moonshotai--Kimi-Linear-48B-A3B-Instruct
    gpu: 141GB
  - line: >-
      moonshotai/Kimi-Linear-48B-A3B-Instruct --tensor-parallel-size 8 --max-model-len 1048576
      --no-enable-prefix-caching --trust-remote-code
    config: moonshotai--Kimi-Linear-48B-A3B-Instruct
    gpu: 192GB

NVIDIA/Nemotron-3-Nano-30B-A3B.md at c227b4e8:
  - line: >-
      nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-FP8 --trust-remote-code --async-scheduling
      --kv-cache-dtype fp8 --tensor-parallel-size 1
    config: nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
    gpu: 141GB
  - line: >-
      nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 --max-num-seqs 8 --tensor-parallel-size 1
      --max-model-len 262144 --port 8000 --trust-remote-code --enable-auto-tool-choice
      --tool-call-parser qwen3_coder --reasoning-parser-plugin nano_v3_reasoning_parser.py
      --reasoning-parser nano_v3
    config: nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
    gpu: 128GB

OpenAI/GPT-OSS.md at 59dc5f18:
  - line: >-
      --model openai/gpt-oss-20b
    config: openai--gpt-oss-20b
    gpu: 80GiB
  - line: >-
      openai/gpt-oss-20b --async-scheduling
    config: openai--gpt-oss-20b
    gpu: 80GiB
  - line: >-
      openai/gpt-oss-120b --async-scheduling
    config: openai--gpt-oss-120b
    gpu: 80GiB
  - line: >-
      openai/gpt-oss-120b --tensor-parallel-size 2 --async-scheduling
    config: openai--gpt-oss-120b
    gpu: 80GiB
  - line: >-
      openai/gpt-oss-120b --tensor-parallel-size 4 --async-scheduling
    config: openai--gpt-oss-120b
    gpu: 80GiB
  - line: >-
      openai/gpt-oss-120b
    config: openai--gpt-oss-120b
    gpu: 192GB
  - line: >-
      openai/gpt-oss-120b --tensor-parallel-size=8 --gpu-memory-utilization 0.95
      --compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE"}' --block-size=64
      --disable-log-request
    config: openai--gpt-oss-120b
    gpu: 192GB
  - line: >-
      openai/gpt-oss-120b --tensor-parallel-size=8 --gpu-memory-utilization 0.95
      --compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE"}' --block-size=64
      --disable-log-request --async-scheduling
    config: openai--gpt-oss-120b
    gpu: 288GB
  - line: >-
      openai/gpt-oss-120b --tool-server demo
    config: openai--gpt-oss-120b
    gpu: 141GB
    refused: "--tool-server isn't supported"
  - line: >-
      openai/gpt-oss-120b --tool-server ip-1:port-1,ip-2:port-2
    config: openai--gpt-oss-120b
    gpu: 141GB
    refused: "--tool-server isn't supported"
  - line: >-
      openai/gpt-oss-120b --tool-call-parser openai --enable-auto-tool-choice
    config: openai--gpt-oss-120b
    gpu: 141GB
  - line: >-
      openai/gpt-oss-120b --tensor_parallel_size 8 --max-model-len 131072 --max-num-batched-tokens
      10240 --max-num-seqs 128 --gpu-memory-utilization 0.85 --no-enable-prefix-caching
    config: openai--gpt-oss-120b
    gpu: 80GiB
  - line: >-
      openai/gpt-oss-120b --config GPT-OSS_Blackwell.yaml --tensor-parallel-size 1
    config: openai--gpt-oss-120b
    gpu: 180GB
    file: |
      kv-cache-dtype: fp8
      compilation-config: '{"pass_config":{"fuse_allreduce_rms":true,"eliminate_noops":true}}'
      async-scheduling: true
      no-enable-prefix-caching: true
      max-cudagraph-capture-size: 2048
      max-num-batched-tokens: 8192
      stream-interval: 20
  - line: >-
      openai/gpt-oss-120b --config GPT-OSS_Hopper.yaml --tensor-parallel-size 1
    config: openai--gpt-oss-120b
    gpu: 141GB
    file: |
      async-scheduling: true
      no-enable-prefix-caching: true
      max-cudagraph-capture-size: 2048
      max-num-batched-tokens: 8192
      stream-interval: 20
  - line: >-
      openai/gpt-oss-120b --config GPT-OSS_EAGLE3_Blackwell.yaml --tensor-parallel-size 1
    config: openai--gpt-oss-120b
    gpu: 180GB
    file: |
      kv-cache-dtype: fp8
      compilation-config: '{"pass_config":{"fuse_allreduce_rms":true,"eliminate_noops":true}}'
      async-scheduling: true
      no-enable-prefix-caching: true
      max-cudagraph-capture-size: 2048
      max-num-batched-tokens: 8192
      stream-interval: 20
      speculative-config: '{"model":"nvidia/gpt-oss-120b-Eagle3-v2","num_speculative_tokens":3,"method":"eagle3","draft_tensor_parallel_size":1}'
    refused: "Baton runs no draft model"
  - line: >-
      openai/gpt-oss-120b --config GPT-OSS_EAGLE3_Hopper.yaml --tensor-parallel-size 1
    config: openai--gpt-oss-120b
    gpu: 141GB
    file: |
      async-scheduling: true
      no-enable-prefix-caching: true
      max-cudagraph-capture-size: 2048
      max-num-batched-tokens: 8192
      stream-interval: 20
      speculative-config: '{"model":"nvidia/gpt-oss-120b-Eagle3-v2","num_speculative_tokens":3,"method":"eagle3","draft_tensor_parallel_size":1}'
    refused: "Baton runs no draft model"
  - line: >-
      openai/gpt-oss-120b --gpu-memory-utilization 0.95 --max-num-batched-tokens 1024
    config: openai--gpt-oss-120b
    gpu: 80GiB

Qwen/AMD/Qwen3-Next-AMD.md at 17918a5e:
  - line: >-
      Qwen/Qwen3-Next-80B-A3B-Instruct --tensor-parallel-size 4 --max-model-len 32768
      --no-enable-prefix-caching
    config: Qwen--Qwen3.5-35B-A3B
    gpu: 192GB

Qwen/Qwen3-235B-A22B-ROCm.md at 38d65d64:
  - line: >-
      Qwen/Qwen3-235B-A22B --tensor-parallel-size 8 --max-num-batched-tokens 32768
      --trust-remote-code --no-enable-prefix-caching --gpu_memory_utilization 0.9
      --enable-expert-parallel --async-scheduling
    config: Qwen--Qwen3-235B-A22B-FP8
    gpu: 288GB
  - line: >-
      Qwen/Qwen3-235B-A22B-FP8 --tensor-parallel-size 8 --max-num-batched-tokens 32768
      --trust-remote-code --no-enable-prefix-caching --gpu_memory_utilization 0.9
      --enable-expert-parallel --async-scheduling
    config: Qwen--Qwen3-235B-A22B-FP8
    gpu: 288GB

Qwen/Qwen3-Coder-480B-A35B.md at f32a8093:
  - line: >-
      Qwen/Qwen3-Coder-480B-A35B-Instruct --max-model-len 32000 --enable-expert-parallel
      --tensor-parallel-size 8 --enable-auto-tool-choice --tool-call-parser qwen3_coder
    config: Qwen--Qwen3-235B-A22B-FP8
    gpu: 141GB
  - line: >-
      Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8 --max-model-len 131072 --enable-expert-parallel
      --data-parallel-size 8 --enable-auto-tool-choice --tool-call-parser qwen3_coder
    config: Qwen--Qwen3-235B-A22B-FP8
    gpu: 141GB
    context: 262144
  - line: >-
      Qwen/Qwen3-Coder-480B-A35B-Instruct --max-model-len 32000 --enable-expert-parallel
      --tensor-parallel-size 8 --enable-auto-tool-choice --tool-call-parser qwen3_coder
      --no-enable-prefix-caching --trust-remote-code
    config: Qwen--Qwen3-235B-A22B-FP8
    gpu: 192GB

Qwen/Qwen3-Next.md at fb40f85f:
  - line: >-
      Qwen/Qwen3-Next-80B-A3B-Instruct --tensor-parallel-size 4 --served-model-name qwen3-next
    config: Qwen--Qwen3.5-35B-A3B
    gpu: 141GB
  - line: >-
      Qwen/Qwen3-Next-80B-A3B-Instruct --tokenizer-mode auto --gpu-memory-utilization 0.8
      --speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'
      --tensor-parallel-size 4 --no-enable-chunked-prefill
    config: Qwen--Qwen3.5-35B-A3B
    gpu: 141GB
  - line: >-
      Qwen/Qwen3-Next-80B-A3B-Instruct --tensor-parallel-size 4 --served-model-name qwen3-next
      --tokenizer-mode auto --speculative-config {"method": "qwen3_next_mtp",
      "num_speculative_tokens": 2} --no-enable-chunked-prefill
    config: Qwen--Qwen3.5-35B-A3B
    gpu: 180GB
    refused: "takes a JSON object in quotes"
    mistyped: true
  - line: >-
      Qwen/Qwen3-Next-80B-A3B-Instruct --tool-call-parser hermes --enable-auto-tool-choice
    config: Qwen--Qwen3.5-35B-A3B
    gpu: 141GB

Qwen/Qwen3.5-Plus-Preview.md at 23247727:
  - line: >-
      Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --language-model-only --reasoning-parser
      deepseek_r1 --enable-prefix-caching
    config: Qwen--Qwen3.5-397B-A17B
    gpu: 141GB
  - line: >-
      Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --speculative-config '{"method": "mtp",
      "num_speculative_tokens": 1}' --reasoning-parser deepseek_r1
    config: Qwen--Qwen3.5-397B-A17B
    gpu: 141GB
  - line: >-
      Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --reasoning-parser deepseek_r1
      --enable-prefix-caching --attention-backend FLASH_ATTN --nnodes 2 --node-rank 0 --master-addr
      <head_node_ip>
    config: Qwen--Qwen3.5-397B-A17B
    gpu: 186GB
  - line: >-
      Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --reasoning-parser deepseek_r1
      --enable-prefix-caching --attention-backend FLASH_ATTN --nnodes 2 --node-rank 1 --master-addr
      <head_node_ip> --headless
    config: Qwen--Qwen3.5-397B-A17B
    gpu: 186GB
    refused: "--node-rank 1 isn't supported"

Qwen/Qwen3.5.md at 4702cf08:
  - line: >-
      Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --reasoning-parser qwen3
      --enable-prefix-caching
    config: Qwen--Qwen3.5-397B-A17B
    gpu: 141GB
  - line: >-
      Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --language-model-only --reasoning-parser qwen3
      --enable-prefix-caching
    config: Qwen--Qwen3.5-397B-A17B
    gpu: 141GB
  - line: >-
      Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --speculative-config '{"method": "mtp",
      "num_speculative_tokens": 1}' --reasoning-parser qwen3
    config: Qwen--Qwen3.5-397B-A17B
    gpu: 141GB
  - line: >-
      Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --reasoning-parser qwen3
      --enable-prefix-caching --attention-backend FLASH_ATTN --nnodes 2 --node-rank 0 --master-addr
      <head_node_ip>
    config: Qwen--Qwen3.5-397B-A17B
    gpu: 186GB
  - line: >-
      Qwen/Qwen3.5-397B-A17B --tensor-parallel-size 8 --reasoning-parser qwen3
      --enable-prefix-caching --attention-backend FLASH_ATTN --nnodes 2 --node-rank 1 --master-addr
      <head_node_ip> --headless
    config: Qwen--Qwen3.5-397B-A17B
    gpu: 186GB
    refused: "--node-rank 1 isn't supported"

Qwen/Qwen3.6.md at 83d2ab6b:
  - line: >-
      Qwen/Qwen3.6-35B-A3B-FP8 -dp 8 --enable-expert-parallel --language-model-only
      --reasoning-parser qwen3 --enable-prefix-caching
    config: Qwen--Qwen3.5-35B-A3B
    gpu: 141GB
  - line: >-
      Qwen/Qwen3.6-35B-A3B-FP8 --tensor-parallel-size 8 --speculative-config '{"method":
      "qwen3_next_mtp", "num_speculative_tokens": 2}' --reasoning-parser qwen3
    config: Qwen--Qwen3.5-35B-A3B
    gpu: 141GB

Qwen/Qwen3.md at 94ffc1dd:
  - line: >-
      Qwen/Qwen3-235B-A22B --trust-remote-code -tp 4 --disable-log-requests --swap-space 32
      --distributed-executor-backend mp --max-num-batched-tokens 32768 --max-model-len 32768
      --no-enable-prefix-caching --gpu-memory-utilization 0.8
    config: Qwen--Qwen3-235B-A22B-FP8
    gpu: 192GB
  - line: >-
      Qwen/Qwen3-235B-A22B-FP8 --trust-remote-code -tp 4 --disable-log-requests --swap-space 16
      --distributed-executor-backend mp --max-num-batched-tokens 32768 --max-model-len 32768
      --no-enable-prefix-caching --gpu-memory-utilization 0.8
    config: Qwen--Qwen3-235B-A22B-FP8
    gpu: 192GB

Qwen/Qwen3Guard-Gen.md at c94b0410:
  - line: >-
      Qwen/Qwen3Guard-Gen-0.6B --host 0.0.0.0 --max-model-len 32768
    config: Qwen--Qwen3-0.6B
    gpu: 141GB
