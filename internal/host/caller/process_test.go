package caller

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"
)

func TestLineageLeadsThroughManyWrappers(t *testing.T) {
	// Each shell starts the next. The last tells its ID, and waits until its input is closed.
	const wrapper = `if [ "$1" -gt 1 ]; then sh -c "$0" "$0" $(($1 - 1)); else echo $$; read -r line; fi; true`
	cmd := exec.CommandContext(t.Context(), "sh", "-c", wrapper, wrapper, "6")
	input, inputErr := cmd.StdinPipe()
	output, outputErr := cmd.StdoutPipe()
	if inputErr != nil || outputErr != nil {
		t.Fatal(inputErr, outputErr)
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	var innermost int
	_, err := fmt.Fscan(output, &innermost)
	found := slices.Collect(lineage(innermost, anyDepth))
	_ = input.Close()
	_ = cmd.Wait()

	if at := slices.IndexFunc(found, func(p Process) bool { return p.PID == os.Getpid() }); at != 6 {
		t.Errorf("this process is number %d in %v, want 6: %v", at, found, err)
	}
}
