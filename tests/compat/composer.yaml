model:
  resnet:
    model_name: resnet50
    initializers: [kaiming_normal, bn_uniform]
optimizer:
  decoupled_sgdw: {lr: 2.048, betas: !!python/tuple [0.9, 0.95]}
max_duration: 90ep
train_batch_size: ${batch_size}
window: &window 20
callbacks:
  speed_monitor:
    window_size: *window
  lr_monitor: {}
  memory_monitor:
  grad_monitor:
    log_layer_grad_norms: True
  checkpoint_saver:
    folder: "{run_name}/checkpoints"
    save_interval: 1
    latest_artifact_name: "{run_name}/checkpoints/latest-rank{rank}"
  image_visualizer:
    interval: 100ba
seed: 17
seed: 18
