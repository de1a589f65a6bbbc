# The two deployments, for a work pool whose workers have wsi-engine installed:
#   prefect work-pool create wsi --type process
#   prefect deploy --all --prefect-file deploy/prefect.yaml
name: wsi-engine

# The flows are imported from the installed package, so there is no code to fetch.
pull: []

definitions:
  pool: &pool
    name: wsi
  # As the workers of compose.yaml see things. Leave out `scheduler` to work in the run's own process.
  parameters: &parameters
    output: /results
    model: breast
    scheduler: tcp://dask-scheduler:8786

deployments:
  - name: default
    entrypoint: wsi_flows.flows.slide
    work_pool: *pool
    parameters: *parameters
    triggers:
      - type: event
        name: wsi.scan.ready
        expect: [wsi.scan.ready]
        parameters:
          path: "{{ event.payload.path }}"
  - name: default
    entrypoint: wsi_flows.flows.cohort
    work_pool: *pool
    parameters: *parameters
