"""Small real trainings with one bug each, and healthy ones that look odd."""
