seed: 0
run_mode: 'pretrain'
runner_config:
  epochs: 2
  sink_mode: False
optimizer:
  type: AdamW
  eps: 1.e-8
callbacks:
  - type: MFLossMonitor
  - type: CheckpointMonitor
    save_checkpoint_steps: 100
monitor_config:
    monitor_on: True
    dump_path: './dump'
    target: ['up.', 'down.weight']
    invert: False
    step_interval: 2
    local_loss_format: ['log', 'tensorboard']
    local_norm_format: ['log']
    device_local_norm_format: 'log'
    optimizer_state_format: null
    weight_state_format: null
    throughput_baseline: null
    print_struct: False
tensorboard:
    tensorboard_dir: 'worker/tensorboard'
