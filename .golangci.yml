version: "2"

run:
  timeout: 10m
  allow-parallel-runners: true

linters:
  default: standard # errcheck, govet, ineffassign, staticcheck, unused
  enable:
    - asasalint
    - bidichk
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - gocheckcompilerdirectives
    - gocritic
    - gosec
    - intrange
    - makezero
    - mirror
    - misspell
    - modernize
    - nilerr
    - nilnesserr
    - noctx
    - nolintlint
    - nosprintfhostport
    - predeclared
    - reassign
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    depguard:
      rules:
        public-packages-stand-alone:
          files: ["**/pkg/**"]
          deny:
            - pkg: nomad-bridge-cni/internal
              desc: pkg/ imports nothing from internal/
    exhaustive:
      default-signifies-exhaustive: true
    gosec:
      excludes:
        - G103 # some system calls have no safe wrapper
        - G104 # errcheck covers it
        - G115 # the kernel's interfaces are fixed-width integers throughout
        # Running plugins and opening files that root's configuration names is the job.
        - G204
        - G304
        - G702
        - G703
    govet:
      enable: [nilness, unusedwrite]
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets: [std-error-handling]
    rules:
      # Tests want seeded randomness and runnable files.
      - path: (_test\.go$|^test/)
        linters: [gosec]

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [nomad-bridge-cni]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
