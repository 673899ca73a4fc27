"""`gpuplane checkpoint bench`: paired restores of the sample job, on the fake GPU and the real CRIU."""
