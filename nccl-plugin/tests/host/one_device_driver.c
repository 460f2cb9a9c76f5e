/* All that the plugin asks of the CUDA driver. */
int cuCtxGetDevice(int *device) {
  *device = 5;
  return 0;
}
