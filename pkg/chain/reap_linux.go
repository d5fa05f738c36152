package chain

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"time"
)

// TagVariable is the environment variable that carries Runner.Tag. It is set,
// if only to the empty string, in every plugin that a Runner starts.
const TagVariable = "CNI_CHAIN_TAG"

// Reap kills every process that descends from a plugin started with this tag,
// and waits briefly until they are gone. Call it before undoing the work of a
// Runner that was killed: its orphans may still be changing the host.
func Reap(tag string) error {
	if tag == "" {
		return nil
	}
	marker := []byte(TagVariable + "=" + tag + "\x00")
	// A process shows no environment for an instant during exec, so one clean
	// pass is not proof.
	clean := 0
	for deadline := time.Now().Add(grace); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		killed, err := killMarked(marker)
		if err != nil {
			return err
		}
		clean++
		if killed {
			clean = 0
		}
		if clean == 2 {
			return nil
		}
	}
	return fmt.Errorf("plugin processes with %s=%s outlive SIGKILL", TagVariable, tag)
}

func killMarked(marker []byte) (killed bool, err error) {
	entries, err := os.ReadDir("/proc")
	if err != nil {
		return false, err
	}
	marked := func(pid string) bool {
		environ, err := os.ReadFile("/proc/" + pid + "/environ")
		return err == nil && bytes.Contains(environ, marker)
	}
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil || !marked(entry.Name()) {
			continue
		}
		// The handle pins the process, so the second look rules out a reused ID.
		process, err := os.FindProcess(pid)
		if err != nil {
			continue
		}
		if marked(entry.Name()) {
			err := process.Kill()
			killed = killed || err == nil
		}
		_ = process.Release()
	}
	return killed, nil
}
