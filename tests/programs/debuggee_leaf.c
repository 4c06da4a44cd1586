// A unit of its own, with a function that the compiler cannot inline into its caller, but hotfold can.
extern volatile int sink;

int debuggee_scale(int value) {
    sink = value;
    return value * 2 + sink;
}
