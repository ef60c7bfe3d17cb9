"""The four methods that the paper compares Fair-CCD with."""
