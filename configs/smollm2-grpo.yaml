# Online GRPO on a CPU: a small chat model learns to answer a sum in a few tokens, and then to stop.
#
#     jaxcp train configs/smollm2-grpo.yaml
output_dir: runs/smollm2-grpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
mesh:
  cp: 2
objective:
  type: grpo
  reward_funcs: [configs/sums/rewards.py:right, configs/sums/rewards.py:finished]
  reward_weights: [1.0, 0.2]
generation:
  max_new_tokens: 14
  num_generations: 8
  eval_samples: 2
data:
  train: configs/sums/train.jsonl
  eval: configs/sums/eval.jsonl
  seq_len: 146
train:
  global_batch_size: 4
  max_steps: 16
  learning_rate: 2e-5
  lr_scheduler_type: constant
  logging_steps: 1
  eval_strategy: steps
  eval_steps: 8
  eval_on_start: true
