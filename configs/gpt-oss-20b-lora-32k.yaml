# LoRA on gpt-oss-20b at 32k tokens, on one GPU of 24 GB or more. Its experts stay in MXFP4.
#
#     jaxcp plan configs/gpt-oss-20b-lora-32k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/gpt-oss-20b-lora-32k.yaml data.train=my/corpus
output_dir: runs/gpt-oss-20b-lora-32k
model:
  path: openai/gpt-oss-20b
  config: # The model's own values, repeated so that it can be planned without a download.
    model_type: gpt_oss
    num_hidden_layers: 24
    num_local_experts: 32
    quantization_config: {quant_method: mxfp4}
  lora: {r: 16, alpha: 32, target_modules: [q_proj, k_proj, v_proj, o_proj]}
mesh:
  dp: 1
data:
  train: data/train
  seq_len: 32768
train:
  global_batch_size: 1
  offload_activations: true
  num_train_epochs: 1
  learning_rate: 1e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.05
