# LoRA on DeepSeek-V4-Flash at 128k tokens, on one node of eight 80 GB GPUs. Its weights stay in FP8 and FP4.
#
#     jaxcp plan configs/deepseek-v4-flash-lora-128k.yaml model.path=null --gpu h100      # needs no download and no GPU
#     jaxcp train configs/deepseek-v4-flash-lora-128k.yaml data.train=my/corpus
output_dir: runs/deepseek-v4-flash-lora-128k
model:
  path: deepseek-ai/DeepSeek-V4-Flash
  config: # The model's own values, repeated so that it can be planned without a download.
    model_type: deepseek_v4
    vocab_size: 129280
    hidden_size: 4096
    num_hidden_layers: 43
    num_attention_heads: 64
    n_routed_experts: 256
    index_topk: 512
    compress_ratios: [0, 0, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128,
                      4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 128, 4, 0]
    expert_dtype: fp4
    quantization_config: {quant_method: fp8, fmt: e4m3, scale_fmt: ue8m0, weight_block_size: [128, 128]}
  lora: {r: 16, alpha: 32}
mesh:
  cp: 8
  fsdp: true
  expert_parallel: true
data:
  train: data/train
  seq_len: 131072
train:
  global_batch_size: 1
  offload_activations: true
  num_train_epochs: 1
  learning_rate: 1e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.05
