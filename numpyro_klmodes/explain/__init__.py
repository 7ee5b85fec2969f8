"""From a judgement to a report: the causes of the KL, the findings and their remedies."""
