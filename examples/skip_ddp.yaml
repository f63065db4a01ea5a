trainer:
  accelerator: cpu
  strategy: ddp
  devices: 2
  max_epochs: 2
  callbacks:
    - class_path: lightning_gradguard.GradGuard
      init_args:
        action: skip
        max_consecutive_skips: 3
