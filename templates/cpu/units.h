/*# Ends the module of the kernel named `entry`. `tiles` are the template arguments of run_tiles. #*/
//% set prefixes = ["", "Rows"] if cache else [""]
// ---- The entry point (cpu/units.h)
//
// This file builds as it stands. But its products are half of the compiler's work, so qgen builds it twice at once, as
// PRODUCTS_UNIT and as KERNEL_UNIT, and links the two.

#ifdef PRODUCTS_UNIT
//% for prefix in prefixes
template struct Products<${prefix}Config>;
//% endfor
#else
#ifdef KERNEL_UNIT
//% for prefix in prefixes
extern template struct Products<${prefix}Config>;
//% endfor
#endif

KERNEL int ${entry}(const Args& args, const Pool& pool, int threads) {
  return run_tiles<${tiles}>(args, pool, threads);
}
#endif

}  // namespace qgen
