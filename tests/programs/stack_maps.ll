; A function with a stack map, as a garbage-collected language's compiler makes them.
declare void @llvm.experimental.stackmap(i64, i32, ...)
declare i64 @at_safepoint(i64)

define dso_local i64 @managed(i64 %n) uwtable {
  %found = call i64 @at_safepoint(i64 %n)
  call void (i64, i32, ...) @llvm.experimental.stackmap(i64 7, i32 0)
  %sum = add i64 %found, 1000
  ret i64 %sum
}
