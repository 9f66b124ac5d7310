# Our own matrix products. There is no such module at run time.

cdef extern from "singa/products.h" nogil:
    enum:
        PRODUCT_SCRATCH "SINGA_PRODUCT_SCRATCH"
    ctypedef struct Matrix "singa_matrix":
        float* values
        Py_ssize_t row, column
    ctypedef struct Product "singa_product":
        Matrix a, b, c
        Py_ssize_t rows, columns, depth, taken, done
    ctypedef struct Products "singa_products":
        void (*work_on)(Product*, float*) noexcept nogil
    const Products* products_for "singa_products_for"(int)
    Matrix starting_at "singa_from"(Matrix, Py_ssize_t, Py_ssize_t)
