// A unit of its own, with functions that the compiler cannot inline into their callers, but hotfold can.
extern volatile int sink;

int debuggee_scale(int value) {
    sink = value;
    return value * 2 + sink;
}

void debuggee_tick(void) {
    sink = 1;
    sink = 0;
}
