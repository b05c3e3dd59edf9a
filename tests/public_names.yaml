# What users have been shown, and so may depend on. test_public_names.py checks the product against it.
# Add to this file. Changing or removing a line breaks somebody's program.

commands:
  serve: [--config, --dry-run, --gpu-memory, --no-api-key, --no-enable-prefix-caching]
  verify: [--config, --allow-tcp, --no-api-key, --no-enable-prefix-caching]
  chat: [--url, --api-key]
  status: [--url, --api-key, --admin-key, --watch, --json]
  scale: [--url, --api-key, --admin-key, --prefill, --decode, --auto]
  drain: [--url, --api-key, --admin-key]
  restart: [--url, --api-key, --admin-key]
  stop: [--url, --api-key, --admin-key]

# Each is a flag of `serve` and `verify`, and a config key. The values can all be given at once.
settings:
  revision: v1
  download-dir: models
  served-model-name: tiny
  model-aliases: [small, little]
  hf-overrides: {rope_theta: 1000}
  chat-template: chat.jinja
  trust-remote-code: true
  ignore-generation-config: true
  tool-call-parser: hermes
  reasoning-parser: none
  dtype: float32
  kv-cache-dtype: float16
  prefill: 2
  decode: 3
  host: 127.0.0.2
  port: 8001
  grpc-port: 9001
  api-key: key
  admin-key: master
  allowed-origins: https://example.com
  ssl-certfile: chain.pem
  ssl-keyfile: key.pem
  max-num-queued-reqs: 7
  keep-alive-seconds: 30.0
  device: cpu
  gpus-per-worker: 0.5
  enforce-eager: true
  max-model-len: 4096
  max-num-seqs: 4
  max-num-batched-tokens: 128
  block-size: 32
  num-blocks: 100
  num-state-slots: 10
  num-window-blocks: 20
  gpu-memory-utilization: 0.5
  enable-prefix-caching: false
  host-blocks: 50
  local-prefill-tokens: 8
  lease-seconds: 5
  checksum-transfers: true
  nixl-backend: libfabric
  hang-seconds: 20
  recovery-seconds: 30
  address: auto
  name: qwen
  detach: true
  routers: 2
  drain-seconds: 6
  min-prefill: 1
  max-prefill: 4
  min-decode: 1
  max-decode: 5
  ttft-slo-ms: 500
  itl-slo-ms: 50
  otlp-traces-endpoint: http://127.0.0.1:4317
  speculative: ngram
  num-speculative-tokens: 2
  tensor-parallel-size: 2
  prefill-tp: 4
  decode-tp: 8
override_blocks: [prefill_overrides, decode_overrides]
override_keys:
  [max-num-seqs, max-num-batched-tokens, num-blocks, num-state-slots, host-blocks, gpu-memory-utilization]
choices:
  dtype: [auto, float32, bfloat16, float16]
  kv_cache_dtype: [auto, fp8, fp8_e4m3]
  quantization: [int8]
  device: [auto, cpu, cuda]
  speculative: [ngram, mtp]
  tool_call_parser:
    [auto, hermes, qwen3_coder, nemotron_json, llama3_json, deepseek_v3, deepseek_v31, kimi_k2,
     minimax_m2, gemma4, openai, muse_glimmer, glm47, deepseek_v32, deepseek_v4]
  reasoning_parser:
    [auto, none, deepseek_r1, kimi_k2, nemotron_v3, qwen3, gemma4, minimax_m2, muse_glimmer, openai_gptoss,
     glm45, glm47, deepseek_v3, deepseek_v4]
model_types:
  [llama, qwen3, deepseek_v2, deepseek_v3, kimi_k2, nemotron_h, granitemoehybrid, kimi_linear,
   qwen2, qwen3_moe, qwen3_5, qwen3_5_moe, qwen3_5_text, qwen3_5_moe_text, qwen3_next, minimax_m2, gpt_oss,
   gemma4, muse_glimmer, kimi_k25]

make_targets: [serve, install, test, test-cluster, test-gpu, bench, bench-gpu, lint, proto]
make_variables: [MODEL, ARGS, LLAMA_SERVER, GGUF]

# For `python -m`, with their flags. `make bench` passes its ARGS to benchmarks.serving.
modules:
  benchmarks.cache: []
  benchmarks.decode_step: []
  benchmarks.gpu: [--only, --layers, --commit]
  benchmarks.handoff: []
  benchmarks.idle: []
  benchmarks.layers: []
  benchmarks.limits: []
  benchmarks.placement: []
  benchmarks.planning: []
  benchmarks.router: []
  benchmarks.serving: [--server, --contenders, --rows, --rounds, --rates, --seed, --report]
  benchmarks.soak: [--faults]
  benchmarks.speculation: []
  deploy.monitoring.dashboards: []

# With the names in each that users are told of.
files:
  benchmarks/lm_eval_tasks/arithmetic_local.yaml: [arithmetic_local]
  benchmarks/lm_eval_tasks/compare.py: []
  benchmarks/lm_eval_tasks/gsm8k_local.yaml: [gsm8k_local]
  deploy/Dockerfile: []
  deploy/cluster/aws.yaml: [baton-role]
  deploy/cluster/kuberay.yaml: [baton-role, "deploy.app:build"]
  deploy/cluster/local.yaml: [baton-role, baton-key]
  deploy/cluster/serve.yaml: ["deploy.app:build"]
  deploy/monitoring/alerts.yml:
    - BatonRouterDown
    - BatonNotFound
    - BatonNoDecodeWorker
    - BatonNoPrefillWorker
    - BatonPagesLeaked
    - BatonLeaseStuck
    - BatonTransfersFailing
    - BatonRequestsFailing
    - BatonSloFastBurn
    - BatonSloSlowBurn
    - BatonStreamsMoving
    - BatonHandoffsRedone
    - BatonCacheFull
    - BatonQueueGrowing
    - BatonNoGraphs
    - BatonGpuLinkOnTcp
    - BatonWorkersMissing
    - BatonWorkersRestarting
    - BatonAutoscalerAtMaximum
    - BatonUpdateFailed
    - BatonUpdateStuck
    - BatonCertificateExpiring
  deploy/monitoring/compose.yaml: []
  deploy/monitoring/grafana/dashboards/overview.json: []
  deploy/monitoring/grafana/dashboards/workers.json: []
  deploy/monitoring/prometheus.yml: [http_sd_configs]
  proto/baton/v1/inference.proto: []
  requirements/cuda.txt: []

exports: [Client, AsyncClient]
client_methods: [generate, sample, stream, tokenize, detokenize, get_model]
answer_attributes:
  [index, text, reasoning, tool_calls, token_ids, logprobs, prompt_logprobs, finish_reason, usage]

# Both generation routes and the Python clients take these.
sampling: &sampling
  max_tokens: 3
  min_tokens: 1
  temperature: 0.5
  top_p: 0.9
  top_k: 20
  min_p: 0.01
  repetition_penalty: 1.1
  presence_penalty: 0.1
  frequency_penalty: 0.1
  logit_bias: {5: 1.0}
  seed: 1
  stop: [END]
  stop_token_ids: [4]
  ignore_eos: true
  cache_salt: tenant

# With a body, it is a POST. The reply must have each of `keys`, at any depth.
routes:
  - path: /health
  - path: /metrics
  - {path: /v1/models, keys: [data, id, max_model_len]}
  - {path: /v1/models/tiny, keys: [id, max_model_len]}
  - {path: /version, keys: [version]}
  - {path: /openapi.json, keys: [openapi, paths]}
  - path: /docs
  - {path: /v1/responses, body: {input: Hi, max_output_tokens: 1}, keys: [output, usage]}
  - {path: /v1/messages, body: {messages: &hi [{role: user, content: Hi}], max_tokens: 1}, keys: [content, usage]}
  - {path: /v1/messages/count_tokens, body: {messages: *hi}, keys: [input_tokens]}
  - {path: /tokenizer_info, keys: [bos_token, eos_token, pad_token, chat_template]}
  - {path: /admin/workers, keys: [id, role, state, node, pid, identity, tokenizer, max_model_len]}
  - {path: /detokenize, body: {tokens: [5]}, keys: [prompt]}
  - {path: /tokenize, body: {prompt: Hi, add_special_tokens: false}, keys: [tokens, count, max_model_len]}
  - path: /tokenize
    body: &chat
      messages:
        - {role: system, content: Be brief.}
        - {role: developer, content: [{type: text, text: Be kind.}]}
        - {role: assistant, content: Hello.}
        - {role: tool, content: Sunny.}
        - {role: user, content: Hi}
      tools: [{type: function, function: {name: weather, strict: true, parameters: {type: object}}}]
      chat_template_kwargs: {enable_thinking: false}
  - path: /v1/completions
    body:
      <<: *sampling
      model: tiny
      prompt: Hi
      n: 2
      echo: true
      logprobs: 1
      return_token_ids: true
      best_of: 1
      suffix: ""
      user: me
      metadata: {}
    keys: [id, choices, text, logprobs, token_ids, finish_reason, usage, prompt_tokens_details, cached_tokens]
  - path: /v1/chat/completions
    body:
      <<: [*sampling, *chat]
      tool_choice: auto
      parallel_tool_calls: false
      functions: []
      logprobs: true
      top_logprobs: 1
      stream: true
      stream_options: {include_usage: true, continuous_usage_stats: true}
    keys: [choices, delta, content, top_logprobs, finish_reason, usage]
  - {path: /v1/chat/completions, body: {<<: *chat, max_completion_tokens: 1, tool_choice: required}}
  - {path: /v1/chat/completions, body: {<<: *chat, max_tokens: 1, tool_choice: none}, keys: [message]}
  - {path: /v1/completions, body: {prompt: Hi, response_format: {type: json_object}}}
  - {path: /v1/completions, body: {prompt: Hi, response_format: {type: json_schema, json_schema: {schema: {}}}}}
  - {path: /v1/completions, body: {prompt: Hi, structured_outputs: {json: {type: integer}}}}
  - {path: /v1/completions, body: {prompt: Hi, structured_outputs: {regex: "[0-9]{4}"}}}
  - {path: /v1/completions, body: {prompt: Hi, structured_outputs: {choice: ["yes", "no"]}}}
  - {path: /v1/completions, body: {prompt: Hi, unknown: 1}, status: 400, keys: [error, message, type, param, code]}
  # These get as far as Serve's controller, which the test doesn't have.
  - {path: /admin/status, status: 503}
  - {path: /admin/targets, status: 503}
  - {path: /admin/scale, body: {prefill: 1, decode: 1}, status: 503}
  - {path: /admin/scale, body: {auto: true}, status: 503}
  - {path: /admin/drain, body: {worker: decode-0}, status: 503}
  - {path: /admin/restart, body: {}, status: 503}
  - {path: /admin/stop, body: {}, status: 503}

# A label lists the values that it must have, of which there may be more.
metrics:
  router:
    baton_time_to_first_token_seconds: {type: histogram}
    baton_inter_token_latency_seconds: {type: histogram}
    baton_e2e_request_latency_seconds: {type: histogram}
    baton_slo_requests_total: {type: counter, slo: [ttft, itl], met: ["true", "false"]}
    baton_request_success_total: {type: counter, finished_reason: [stop, length, tool_calls]}
    baton_request_failures_total: {type: counter, code: ["400", "429", "500", "503"]}
    baton_prompt_tokens_total: {type: counter}
    baton_generation_tokens_total: {type: counter}
    baton_migrations_total: {type: counter}
    baton_handoff_retries_total: {type: counter}
    baton_workers: {type: gauge, pool: [prefill, decode]}
  prefill: &every_worker
    baton_num_requests_waiting: {type: gauge}
    baton_num_requests_running: {type: gauge}
    baton_queued_prompt_tokens: {type: gauge}
    baton_prompt_tokens_computed_total: {type: counter}
    baton_step_time_seconds: {type: histogram}
    baton_batch_rows: {type: histogram, kind: [decode, short_extend, long_extend, prefill]}
    baton_pages_in_use: {type: gauge}
    baton_kv_cache_usage_perc: {type: gauge}
    baton_window_pages_in_use: {type: gauge}
    baton_window_usage_ratio: {type: gauge}
    baton_state_slots_in_use: {type: gauge}
    baton_state_slot_usage_ratio: {type: gauge}
    baton_pages_cached: {type: gauge}
    baton_host_pages_cached: {type: gauge}
    baton_num_preemptions_total: {type: counter}
    baton_retractions_total: {type: counter}
    baton_leases_held: {type: gauge}
    baton_oldest_lease_age_seconds: {type: gauge}
    baton_kv_transfer_bytes_total: {type: counter, kind: [kv, state]}
    baton_kv_transfer_seconds_total: {type: counter}
    baton_kv_transfer_late_bytes_total: {type: counter}
    baton_kv_transfer_checked_bytes_total: {type: counter}
    baton_kv_transfer_failures_total: {type: counter}
  decode:
    <<: *every_worker
    baton_request_queue_time_seconds: {type: histogram}
    baton_request_prefill_time_seconds: {type: histogram}
    baton_request_transfer_time_seconds: {type: histogram}
    baton_request_first_step_time_seconds: {type: histogram}
    baton_prefix_cache_queries_total: {type: counter}
    baton_prefix_cache_hits_total: {type: counter}
    baton_decode_steps_total: {type: counter, mode: [graph, static, eager]}
    baton_draft_tokens_total: {type: counter}
    baton_accepted_draft_tokens_total: {type: counter}

grpc_services: [baton.v1.Inference, grpc.health.v1.Health]
baton.v1:
  Inference:
    - Generate(GenerateRequest) stream GenerateResponse
    - Tokenize(TokenizeRequest) TokenizeResponse
    - Detokenize(DetokenizeRequest) DetokenizeResponse
    - GetModel(GetModelRequest) Model
  FinishReason:
    - FINISH_REASON_UNSPECIFIED = 0
    - FINISH_REASON_STOP = 1
    - FINISH_REASON_LENGTH = 2
    - FINISH_REASON_TOOL_CALLS = 3
  GenerateRequest:
    - string prompt = 1
    - repeated uint32 token_ids = 2
    - repeated ChatMessage messages = 3
    - Sampling sampling = 4
    - string model = 5
    - repeated Tool tools = 6
    - string tool_choice = 7
    - string chat_template_kwargs = 8
    - optional bool parallel_tool_calls = 9
    - optional string json_schema = 10
    - optional string regex = 11
    - repeated string choices = 12
    - string cache_salt = 13
    - string reasoning_effort = 14
    - bool continue_final_message = 15
    - optional string grammar = 16
  ChatMessage:
    - string role = 1
    - string content = 2
    - string reasoning = 3
    - repeated ToolCall tool_calls = 4
    - string tool_call_id = 5
    - string name = 6
  Tool:
    - string name = 1
    - string description = 2
    - string parameters = 3
    - bool strict = 4
  ToolCall:
    - uint32 index = 1
    - string id = 2
    - string name = 3
    - string arguments = 4
  Sampling:
    - optional int32 max_tokens = 1
    - optional double temperature = 2
    - optional double top_p = 3
    - optional int32 top_k = 4
    - optional int64 seed = 5
    - repeated string stop = 6
    - bool ignore_eos = 7
    - optional int32 logprobs = 8
    - optional int32 prompt_logprobs = 9
    - optional int32 n = 10
    - int32 min_tokens = 11
    - optional double min_p = 12
    - double presence_penalty = 13
    - double frequency_penalty = 14
    - optional double repetition_penalty = 15
    - repeated Sampling.LogitBiasEntry logit_bias = 16
    - repeated uint32 stop_token_ids = 17
    - repeated string bad_words = 18
    - repeated uint32 allowed_token_ids = 19
  GenerateResponse:
    - string text = 1
    - repeated uint32 token_ids = 2
    - repeated TokenLogprobs logprobs = 3
    - FinishReason finish_reason = 4
    - Usage usage = 5
    - uint32 index = 6
    - string reasoning = 7
    - repeated ToolCall tool_calls = 8
    - repeated TokenLogprobs prompt_logprobs = 9
  TokenLogprobs:
    - float logprob = 1
    - repeated Candidate top = 2
  Candidate:
    - uint32 token_id = 1
    - float logprob = 2
  Usage:
    - uint32 prompt_tokens = 1
    - uint32 completion_tokens = 2
    - uint32 cached_tokens = 3
  TokenizeRequest:
    - optional string prompt = 1
    - repeated ChatMessage messages = 2
    - repeated Tool tools = 3
    - string chat_template_kwargs = 4
    - optional bool add_special_tokens = 5
    - string reasoning_effort = 6
    - bool continue_final_message = 7
  TokenizeResponse:
    - repeated uint32 token_ids = 1
  DetokenizeRequest:
    - repeated uint32 token_ids = 1
  DetokenizeResponse:
    - string text = 1
  Model:
    - string name = 1
    - optional uint32 max_model_len = 2
    - optional uint32 vocab_size = 3
    - string bos_token = 4
    - string eos_token = 5
    - string pad_token = 6
    - string chat_template = 7
  LogitBiasEntry:
    - uint32 key = 1
    - double value = 2
