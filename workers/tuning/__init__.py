"""`lockstep tune`: trying the cuda back end's `Choices` on the card at hand. Serving never does."""
