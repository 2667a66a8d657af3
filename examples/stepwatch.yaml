callbacks:
  grad_monitor:
    log_layer_grad_norms: true
  speed_monitor:
    window_size: 20
