"""The numbers of the data types, which classic programs read from here."""

kFloat32 = 0
kFloat16 = 1
kInt = 2
kChar = 3
kDouble = 4
