"""A fake GPU whose memory is real bytes outside the job, its checkpoint engine, and a job to try it with."""
