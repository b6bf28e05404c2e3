# A tiny model from scratch, on bytes, over all three axes. It downloads nothing, and is quick on a laptop.
output_dir: runs/tiny-bytes
model:
  tokenizer: bytes
  config:
    model_type: llama
    vocab_size: 257
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    max_position_embeddings: 1024
    bos_token_id: null
    eos_token_id: 256
mesh:
  dp: 2
  cp: 2
  tp: 2
data:
  train: python-manual:train
  eval: python-manual:eval
  seq_len: 1024
train:
  global_batch_size: 2
  max_steps: 40
  learning_rate: 5e-3
  logging_steps: 10
  eval_on_start: true
  overwrite_output_dir: true
