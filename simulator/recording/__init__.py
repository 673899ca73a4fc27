"""What a run notes as it goes, for the report's figures and the page's charts."""
