# Four choices for each of 64 products: hard enough that two back ends can't agree by luck.
task: arithmetic_local
custom_dataset: !function data.products
test_split: test
output_type: multiple_choice
doc_to_text: "Question: What is {{left}} times {{right}}?\nAnswer: {{left}} * {{right}} ="
doc_to_choice: choices
doc_to_target: label
metric_list:
  - metric: acc
    aggregation: mean
    higher_is_better: true
