# Which terms does a linear model of the log counts need?
task: select
data: quickstart/visits.csv
formula: log1p(visits) ~ risk + I(risk^2) + I(risk^3) + abs(risk)
inclusion_prior: 0.3
