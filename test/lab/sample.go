package lab

import (
	"hash/crc32"
	"os"
	"strconv"
	"testing"
)

// sampleVariable holds a number if each test is to run on one of its firewalls only.
const sampleVariable = "LAB_SAMPLE"

// Sample returns those of a test's firewalls that this run covers: all of them, or with
// LAB_SAMPLE=N the one that N and the test's name pick. Three numbers in a row cover all.
func Sample(t *testing.T, firewalls []Firewall) []Firewall {
	t.Helper()
	setting := os.Getenv(sampleVariable)
	if setting == "" {
		return firewalls
	}
	turn, err := strconv.ParseUint(setting, 10, 16)
	if err != nil {
		t.Fatalf("%s must be a small whole number: %v", sampleVariable, err)
	}
	pick := (uint64(crc32.ChecksumIEEE([]byte(t.Name()))) + turn) % uint64(len(firewalls))
	return firewalls[pick : pick+1]
}
