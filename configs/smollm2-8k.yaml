# Continued pre-training of a small model on your own text, at its full context:
#
#     jaxcp train configs/smollm2-8k.yaml data.train=my/corpus data.eval=my/held-out.jsonl
output_dir: runs/smollm2-8k
model:
  path: HuggingFaceTB/SmolLM2-135M
mesh:
  cp: 2
  fsdp: true
data:
  train: python-manual:train
  eval: python-manual:eval
  seq_len: 8192
train:
  per_device_train_batch_size: 1
  gradient_accumulation_steps: 2
  num_train_epochs: 1
  learning_rate: 1e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  weight_decay: 0.01
  eval_on_start: true
