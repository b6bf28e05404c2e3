# Full fine-tuning of Llama-3.1-8B at its whole context, on one node of eight 80 GB GPUs.
#
#     jaxcp plan configs/llama-3.1-8b-128k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/llama-3.1-8b-128k.yaml data.train=my/corpus
output_dir: runs/llama-3.1-8b-128k
model:
  path: meta-llama/Llama-3.1-8B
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
data:
  train: data/train
  seq_len: 131072
train:
  global_batch_size: 8
  gradient_accumulation_steps: 8
  num_train_epochs: 1
  learning_rate: 1e-5
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  warmup_steps: 0.05
  adam_beta2: 0.95
  weight_decay: 0.1
