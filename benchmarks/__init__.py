"""Speed, measured beside plain baselines. The baselines are also the tests' slow references."""
