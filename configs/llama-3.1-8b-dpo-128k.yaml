# DPO of Llama-3.1-8B-Instruct at its whole context, on one node of eight 80 GB GPUs. No second model is held.
#
#     jaxcp plan configs/llama-3.1-8b-dpo-128k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/llama-3.1-8b-dpo-128k.yaml data.train=my/pairs.jsonl
output_dir: runs/llama-3.1-8b-dpo-128k
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  config: # the model's own values, repeated so that it can be planned without access to it
    model_type: llama
    vocab_size: 128256
    hidden_size: 4096
    intermediate_size: 14336
    num_hidden_layers: 32
    num_attention_heads: 32
    num_key_value_heads: 8
    max_position_embeddings: 131072
mesh:
  cp: 8
  fsdp: true
objective:
  type: dpo
  beta: 0.1
data:
  train: data/pairs
  seq_len: 131072 # holds the prompt once, and both completions
train:
  global_batch_size: 8
  gradient_accumulation_steps: 8
  num_train_epochs: 1
  learning_rate: 5e-7
  lr_scheduler_type: cosine
  warmup_steps: 0.1
