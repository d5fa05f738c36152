package bench

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"nomad-bridge-cni/test/lab"
)

// processOf is a process of the sandbox.
type processOf struct {
	*lab.Host
	pid int
}

// processorSeconds includes the programs that it has run.
func (p processOf) processorSeconds() (seconds float64) {
	const ticksPerSecond = 100
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", p.pid))
	p.Must(err)
	for _, field := range strings.Fields(string(stat))[13:17] {
		ticks, err := strconv.ParseFloat(field, 64)
		p.Must(err)
		seconds += ticks / ticksPerSecond
	}
	return seconds
}

func (p processOf) megabytes(field string) float64 {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.pid))
	p.Must(err)
	_, rest, _ := strings.Cut(string(status), field+":")
	kibibytes, err := strconv.ParseFloat(strings.Fields(rest)[0], 64)
	p.Must(err)
	return kibibytes * 1024 / 1e6
}
