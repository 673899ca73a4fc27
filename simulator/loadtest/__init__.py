"""`gpuplane loadtest`: reviews for the webhooks, their right verdicts, and Locust to send them.

Importing Locust has gevent patch the standard library, which asyncio does not survive. So only
`locustfile` and `generator` import it, and they run in a process of their own.
"""
