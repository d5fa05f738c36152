package bench

import (
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"sync"
	"time"
)

// scenario is a series of measurements on one host.
type scenario string

const (
	emptyScenario      scenario = "empty"
	containersScenario scenario = "containers"
	portsScenario      scenario = "ports"
	parallelScenario   scenario = "parallel"
	conntrackScenario  scenario = "conntrack"
)

var allScenarios = []scenario{emptyScenario, containersScenario, portsScenario, parallelScenario, conntrackScenario}

func (s scenario) run(h *host) {
	flows := usualFlows
	switch s {
	case emptyScenario:
		h.measureBeside(0)
	case containersScenario:
		h.growContainers()
	case portsScenario:
		h.growPorts()
	case parallelScenario:
		h.addInParallel()
	case conntrackScenario:
		flows = h.plan.flows
		h.trackFlows(flows)
		h.cycle(row{addFlows, flows}, row{delFlows, flows}, usualPorts)
	}
	if left := h.countFlows(); left < flows {
		h.T.Fatalf("the conntrack table shrank from %d to %d entries during the measurement", flows, left)
	}
}

// growContainers fills the host, and measures at each size in the plan.
func (h *host) growContainers() {
	var running int
	var total float64
	for _, size := range h.plan.containers {
		if size > busyHost && !h.contender.ours() && h.contender != floor {
			return
		}
		fresh := h.containers(size - running)
		// Stock portmap would take minutes to fill the host with the very same rules.
		own, hurry := h.driver, size > busyHost && h.contender == iptables
		if hurry {
			h.driver = builtinIPTables.driver(h.Host)
		}
		for _, c := range fresh {
			total += h.call(add, c)
			if running++; running%50 == 0 {
				h.progress(fmt.Sprintf("%d of %d containers", running, size))
			}
		}
		h.Must(h.reach(fresh[0]))
		if h.driver = own; !hurry {
			h.record(figure{Row: row{fill, size}, Samples: []float64{total / 1000}})
		}
		h.measureBeside(size)
	}
}

// measureBeside measures one more container on a host that runs some already.
func (h *host) measureBeside(running int) {
	h.cycle(row{addRunning, running}, row{delRunning, running}, usualPorts)
	h.cycleWithoutPorts(row{addBare, running})
	h.measureConnections(running)
	if h.contender.ours() {
		h.measureMemory(running)
	}
}

// growPorts keeps one container running, so that netavark keeps its bridge.
func (h *host) growPorts() {
	h.call(add, h.container(1))
	for _, ports := range h.plan.ports {
		if ports <= slowPorts || h.contender.ours() {
			h.cycle(row{addPorts, ports}, row{delPorts, ports}, ports)
		}
	}
}

// addInParallel times bursts of ADDs beside one running container. A peer's
// failures are reported with its figure; ours end the run.
func (h *host) addInParallel() {
	h.call(add, h.container(usualPorts))
	f := figure{Row: row{burst, h.plan.parallel}}
	var attached []*container
	h.repeat(3, func() {
		for _, c := range attached {
			h.call(del, c)
		}
		attached = nil
		fresh := h.containers(h.plan.parallel)
		errs := make([]error, len(fresh))
		var wg sync.WaitGroup
		start := time.Now()
		for i, c := range fresh {
			wg.Go(func() { _, errs[i] = h.driver.call(add, c, (*exec.Cmd).Run) })
		}
		wg.Wait()
		f.Samples = append(f.Samples, time.Since(start).Seconds())
		for i, c := range fresh {
			if errs[i] == nil {
				attached = append(attached, c)
				errs[i] = h.reach(c)
			}
		}
		errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
		if h.contender.ours() || len(errs) == len(fresh) {
			h.Must(errors.Join(errs...))
		}
		f.Failed += len(errs)
	})
	h.record(f)
}
