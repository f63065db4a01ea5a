trainer:
  devices: 1
  max_epochs: 2
  callbacks:
    - class_path: lightning_gradguard.GradGuard
