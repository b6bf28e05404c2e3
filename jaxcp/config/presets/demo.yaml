# SmolLM2-135M reads Python's manual, in rows of 4,096 tokens shared by two devices. About a minute a step on two cores.
output_dir: runs/demo
model:
  path: HuggingFaceTB/SmolLM2-135M
mesh:
  dp: 1
  cp: 2
  fsdp: true
data:
  train: python-manual:train
  eval: python-manual:eval
  seq_len: 4096
train:
  global_batch_size: 1
  max_steps: 8
  learning_rate: 1e-4
  eval_on_start: true
  overwrite_output_dir: true
