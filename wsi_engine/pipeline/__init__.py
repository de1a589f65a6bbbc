"""The only place that joins the stages: survey, plan, blocks, fusion and outputs."""
