"""Slotbus beside the floor that Kafka sets, and beside kube-scheduler, Ray and Slurm."""
