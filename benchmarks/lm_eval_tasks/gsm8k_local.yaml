# GSM8K with no examples. Give the test split as --metadata '{"gsm8k": "FILE"}'.
task: gsm8k_local
custom_dataset: !function data.gsm8k
test_split: test
output_type: generate_until
# The answer is begun, because after a bare "Answer:" SmolLM2 mostly ends at once.
doc_to_text: "Question: {{question}}\nAnswer: Let's think step by step. First,"
doc_to_target: "{{answer}}"
generation_kwargs:
  until: ["Question:"]
  do_sample: false
  temperature: 0.0
  max_gen_toks: 128
filter_list:
  - name: last-number
    filter:
      - function: regex
        regex_pattern: "-?[0-9][0-9,]*(?:\\.[0-9]+)?"
        group_select: -1
      - function: take_first
metric_list:
  - metric: exact_match
    aggregation: mean
    higher_is_better: true
    regexes_to_ignore: [",", "(?s).*#### "]
