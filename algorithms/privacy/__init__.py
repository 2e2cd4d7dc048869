"""The gate on what may be shared, and the attacks with which `audit` tests visits."""
