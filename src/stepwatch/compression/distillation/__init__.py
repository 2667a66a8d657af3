"""Knowledge distillation from a teacher's outputs."""
