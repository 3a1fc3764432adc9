"""What the control plane costs. **The forward pass is simulated:** no figure here is a model's speed.

python -m benchmarks.control_plane            both parts
python -m benchmarks.control_plane host       the scheduler and a rank's host code, timed in this process
python -m benchmarks.control_plane served     a real server, whose ranks' devices take a fixed time for a step
"""
