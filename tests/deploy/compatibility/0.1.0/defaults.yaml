model: some/model
