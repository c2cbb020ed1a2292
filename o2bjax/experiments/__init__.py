"""What `o2bjax run` does: configs, problems, reference solvers, reports and plots. Nothing here is public."""
