package agent

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// reapOrphans does init's job for the executors of a stopped agent, which become
// children of the test process. A restarted agent waits for such a process to
// vanish when it stops the task, and a zombie never does.
var reapOrphans = sync.OnceFunc(func() {
	go func() {
		var before map[int]bool
		for range time.Tick(500 * time.Millisecond) {
			now := zombies()
			for pid := range now {
				// One that os/exec is waiting for does not last from one look to the next.
				if before[pid] {
					_, _ = syscall.Wait4(pid, nil, syscall.WNOHANG, nil)
				}
			}
			before = now
		}
	}()
})

// zombies returns the Nomad processes that have ended and are children of PID 1.
func zombies() map[int]bool {
	found := map[int]bool{}
	name := filepath.Base(Binary())
	name = name[:min(len(name), 15)] // as the kernel cuts it
	files, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, file := range files {
		stat, _ := os.ReadFile(file)
		if number, _, ok := strings.Cut(string(stat), " ("+name+") Z 1 "); ok {
			pid, _ := strconv.Atoi(number)
			found[pid] = true
		}
	}
	return found
}
