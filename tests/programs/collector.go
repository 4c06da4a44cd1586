// Grows its stack, collects garbage and recovers from a panic: each looks return addresses up in Go's own tables.
package main

import (
	"fmt"
	"runtime"
)

func descend(depth int, above *int) int {
	if depth == 0 {
		runtime.GC()
		return *above
	}
	here := *above + depth%7
	return descend(depth-1, &here) + len(make([]byte, depth%50))
}

func recovers(index int) (result int) {
	defer func() {
		if recover() != nil {
			result = -1
		}
	}()
	return []int{1, 2, 3}[index]
}

func main() {
	sum := 0
	for round := 0; round < 5; round++ {
		sum += descend(20000, &round) + recovers(round)
	}
	caller, _, _, _ := runtime.Caller(0)
	fmt.Println(sum, runtime.FuncForPC(caller).Name())
}
