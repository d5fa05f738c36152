package bench

import (
	"cmp"
	"context"
	"debug/buildinfo"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/test/lab"
)

const unknown = "unknown"

// machine is what the figures depend on.
type machine struct{ hardware, kernel, software string }

func describeMachine(ctx context.Context) machine {
	kibibytes, _ := strconv.ParseFloat(procValue("meminfo", `MemTotal:\s*(\d+)`), 64)
	hardware := fmt.Sprintf("%s (%s), %d cores, %.0f GiB", procValue("cpuinfo", `model name\s*: (.*)`), runtime.GOARCH, runtime.NumCPU(), kibibytes/(1<<20))
	if procValue("cpuinfo", `\b(hypervisor)\b`) != unknown {
		hardware += ", a virtual machine"
	}
	software := []string{
		"nomad-bridge-cni " + config.Release, "stock plugins " + stockVersion(), runtime.Version(),
		"iptables " + programVersion(ctx, "iptables-nft") + " (nf_tables)", "nft " + programVersion(ctx, "nft"),
	}
	if netavarkPath() != "" {
		software = append(software, "netavark "+programVersion(ctx, netavarkPath()))
	}
	return machine{
		hardware: hardware + "; load average " + procValue("loadavg", `(\S+)`) + " at the start",
		kernel: fmt.Sprintf("Linux %s, with %s conntrack buckets", procValue("sys/kernel/osrelease", `([\d.]+)`),
			procValue("sys/net/netfilter/nf_conntrack_buckets", `(\d+)`)),
		software: strings.Join(software, ", "),
	}
}

// procValue returns what the pattern's group matches in a file below /proc.
func procValue(file, pattern string) string {
	text, _ := os.ReadFile("/proc/" + file)
	if match := regexp.MustCompile(pattern).FindSubmatch(text); match != nil {
		return string(match[1])
	}
	return unknown
}

func programVersion(ctx context.Context, program string) string {
	if _, err := exec.LookPath(program); err != nil {
		program = filepath.Join("/usr/sbin", program) // which only root has in PATH
	}
	out, _ := exec.CommandContext(ctx, program, "--version").Output()
	return cmp.Or(string(regexp.MustCompile(`\d+(\.\d+)+`).Find(out)), unknown)
}

func stockVersion() string {
	info, err := buildinfo.ReadFile(filepath.Join(lab.StockDir(), "bridge"))
	if err != nil {
		return unknown
	}
	return strings.TrimPrefix(info.Main.Version, "v")
}
