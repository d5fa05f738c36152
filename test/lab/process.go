package lab

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// Descendants returns a process and all below it, parents first.
func Descendants(pid int) []int {
	family := []int{pid}
	lists, _ := filepath.Glob("/proc/" + strconv.Itoa(pid) + "/task/*/children")
	for _, list := range lists {
		children, _ := os.ReadFile(list) // the thread may have ended
		for text := range strings.FieldsSeq(string(children)) {
			if child, err := strconv.Atoi(text); err == nil {
				family = append(family, Descendants(child)...)
			}
		}
	}
	return family
}

// ReapOrphans does init's job for the rest of the test: it collects ended processes
// that have become children of the sandbox's first one. It takes only those whose
// program's name begins with prefix.
func ReapOrphans(prefix string) {
	prefix = prefix[:min(len(prefix), 15)] // as the kernel cuts a name
	go func() {
		var before map[int]bool
		for range time.Tick(500 * time.Millisecond) {
			now := zombies(prefix)
			for pid := range now {
				// One that os/exec is waiting for does not last from one look to the next.
				if before[pid] {
					_, _ = syscall.Wait4(pid, nil, syscall.WNOHANG, nil)
				}
			}
			before = now
		}
	}()
}

func zombies(prefix string) map[int]bool {
	found := map[int]bool{}
	files, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, file := range files {
		stat, _ := os.ReadFile(file)
		if number, rest, ok := strings.Cut(string(stat), " ("+prefix); ok && strings.Contains(rest, ") Z 1 ") {
			pid, _ := strconv.Atoi(number)
			found[pid] = true
		}
	}
	return found
}
